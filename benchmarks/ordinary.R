# A peer's nearest analysis to one in ordinary.py: `Rscript ordinary.R NAME TABLE`. Prints the seconds and the peer.
suppressMessages({
  library(mediation)
  library(lavaan)
  library(lme4)
  library(survival)
})
arguments <- commandArgs(TRUE)
table <- read.csv(arguments[2])
plus <- function(terms) paste(terms, collapse = " + ")
mediators <- grep("^m", names(table), value = TRUE)
causes <- plus(grep("^x", names(table), value = TRUE))

paths <- function(...) {
  model <- c(
    sprintf("%1$s ~ a_%1$s * a + %2$s", mediators, causes),
    paste("y ~ a +", plus(c(sprintf("b_%1$s * %1$s", mediators), causes))),
    paste("indirect :=", plus(sprintf("a_%1$s * b_%1$s", mediators)))
  )
  parameterEstimates(sem(model, table, ...))
  "lavaan"
}

simulated <- function(first, second, ...) {
  mediate(first, second, sims = 1000, ...)
  "R mediation"
}

analyses <- list(
  scores = function() paths(ordered = c(mediators, "y")),
  binary = function() paths(ordered = mediators),
  mediators = paths,
  items = function() {
    items <- function(name) plus(grep(paste0("^", name, "_"), names(table), value = TRUE))
    model <- c(sprintf("%s =~ %s", c("a", "m", "y"), sapply(c("a", "m", "y"), items)), "m ~ p * a", "y ~ a + q * m", "indirect := p * q")
    parameterEstimates(sem(model, table, ordered = TRUE))
    "lavaan"
  },
  gaps = function() paths(missing = "fiml.x"),
  covariates = function() simulated(
    lm(paste("m0 ~ a +", causes), table), lm(paste("y ~ a * m0 +", causes), table),
    treat = "a", mediator = "m0"
  ),
  survival = function() simulated(
    lm(m ~ x + z, table), survreg(Surv(y, event) ~ x * m + z, table),
    treat = "x", mediator = "m"
  ),
  slopes = function() simulated(
    glmer(attachment ~ catholic + gender + income + pared + (1 | SCH_ID), table, family = binomial),
    glmer(fight ~ catholic * attachment + gender + income + pared + (1 + attachment | SCH_ID), table, family = binomial),
    treat = "catholic", mediator = "attachment"
  )
)

if (arguments[1] %in% names(analyses)) {
  set.seed(0)
  seconds <- system.time(peer <- analyses[[arguments[1]]]())[["elapsed"]]
  cat(sprintf("%.3g s, %s", seconds, peer))
}
