# Usage: Rscript references.R, in this directory.
suppressMessages({library(mgcv); library(lme4); library(survival)})
options(digits = 4, width = 120)
hours <- read.csv("../../../bayesq/datasets/bike_hours.csv")
evenings <- hours[hours$hour == 17 & hours$humidity > 0, ]
evenings$month <- as.integer(substr(evenings$date, 6, 7))

fit <- gam(rentals ~ working + s(temperature) + s(humidity), nb(), evenings, method = "REML")
new <- data.frame(working = 1, temperature = c(0, 10, 20, 30, 35), humidity = c(40, 90, 60, 30, 50))
print(predict(fit, new, se.fit = TRUE))
print(fit$family$getTheta(TRUE))

fit <- lmer(rentals ~ humidity + (working | month), evenings)
print(coef(summary(fit)))
print(VarCorr(fit))

fit <- gam(list(rentals ~ s(temperature) + humidity, ~ working + s(temperature)), gaulss(), evenings)
print(predict(fit, new, se.fit = TRUE))

fit <- survreg(Surv(time, status == 1) ~ sex + log(thickness) + ulcer, read.csv("melanoma.csv"))
print(summary(fit)$table)

sids <- read.csv("sids.csv", stringsAsFactors = FALSE)
sids$region <- factor(seq_len(nrow(sids)))
neighbors <- setNames(lapply(strsplit(sids$neighbors, " "), function(x) as.integer(x) + 1), sids$region)
fit <- gam(deaths ~ I(nonwhite_births / births) + s(region, bs = "mrf", xt = list(nb = neighbors)),
           poisson, rbind(sids, transform(sids[1, ], deaths = 0, births = 1e-9, nonwhite_births = 0)),
           offset = log(births), method = "REML")  # mgcv needs as many rows as coefficients
print(summary(fit)$p.table)
print(predict(fit, sids[c(1, 25, 50, 85, 94), ], se.fit = TRUE))
