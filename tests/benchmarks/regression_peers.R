# Usage: Rscript regression_peers.R WORKLOAD TABLE
# Prints JSON: the time of the second fit, its estimates, and a sixteenth of their standard errors,
# so that the two sides agree if they differ by less than about a third of one.
arguments <- commandArgs(TRUE)
table <- read.csv(arguments[2])

fit_additive <- function() {
  table$group <- factor(table$group)
  fit <- mgcv::bam(
    y ~ s(x1, bs = "cr", k = 30) + s(x2, bs = "cr", k = 30) + s(x3, bs = "cr", k = 30) + s(group, bs = "re"),
    family = poisson, data = table, discrete = TRUE)
  prediction <- predict(fit, type = "response", se.fit = TRUE)
  list(prediction$fit[1:9], prediction$se.fit[1:9])
}

fit_sleep <- function() {
  coefficients <- coef(summary(lme4::lmer(Reaction ~ Days + (Days | Subject), table)))
  list(coefficients[, 1], coefficients[, 2])
}

fit <- match.fun(paste0("fit_", arguments[1]))
invisible(fit())
elapsed <- system.time(result <- fit())
cat(sprintf('{"seconds": %f, "cpu_seconds": %f, "estimates": [%s], "errors": [%s]}\n',
            elapsed[["elapsed"]], elapsed[["user.self"]] + elapsed[["sys.self"]],
            toString(result[[1]]), toString(result[[2]] / 16)))
