# Rscript latent_gaussian.R KIND DIRECTORY LOG_MEDIAN...
# Fits with TMB twice, and writes the second fit and its CPU seconds to DIRECTORY/result.json.
suppressMessages({
  library(Matrix)
  library(TMB)
})
arguments <- commandArgs(trailingOnly = TRUE)
kind <- arguments[1]
directory <- arguments[2]
log_median <- as.numeric(arguments[-(1:2)])

# The template compiles once for each version of its source.
source_file <- sub("R$", "cpp", sub("--file=", "", grep("--file=", commandArgs(), value = TRUE)))
build_directory <- file.path(tools::R_user_dir("bayesq", "cache"), tools::md5sum(source_file))
library_stem <- file.path(build_directory, "latent_gaussian")
if (!file.exists(dynlib(library_stem))) {
  dir.create(build_directory, showWarnings = FALSE, recursive = TRUE)
  file.copy(source_file, build_directory)
  compile(paste0(library_stem, ".cpp"), flags = "-O2 -w", framework = "TMBad")
}
dyn.load(dynlib(library_stem))

convert_to_triplets <- function(matrix) as(as(matrix, "generalMatrix"), "TsparseMatrix")
structure <- readMM(file.path(directory, "structure.mtx"))
size <- nrow(structure)
observations <- read.csv(file.path(directory, "observations.csv"))
is_areal <- kind == "areal"
data <- c(observations, list(
  kind = kind, log_median = log_median, structure = convert_to_triplets(structure),
  spde = lapply(list(M0 = Diagonal(size), M1 = structure, M2 = structure %*% structure), convert_to_triplets),
  spacing = 1 / (sqrt(size) - 1)
))
start <- list(theta = log_median, f = numeric(size))
if (is_areal) start <- c(start, list(slope = 0, deviation = numeric(size)))

fit_model <- function() {
  model <- MakeADFun(data, start, random = names(start)[-1], DLL = "latent_gaussian", silent = TRUE)
  optimum <- nlminb(model$par, model$fn, model$gr)
  sdreport(model, optimum$par)
}

invisible(fit_model())
elapsed <- system.time(fit <- fit_model())
latent <- split(fit$par.random, names(fit$par.random))
means <- latent$f
if (is_areal) means <- means + latent$deviation + latent$slope * observations$x
result <- list(
  seconds = elapsed[["user.self"]] + elapsed[["sys.self"]], modes = fit$par.fixed,
  sds = sqrt(diag(fit$cov.fixed)), means = means
)
fields <- sprintf('"%s": [%s]', names(result), sapply(result, paste, collapse = ", "))
writeLines(sprintf("{%s}", paste(fields, collapse = ", ")), file.path(directory, "result.json"))
