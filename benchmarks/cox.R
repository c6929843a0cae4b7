# The g-formula on a Cox model with a baseline for each arm, bootstrapped. Prints the seconds, the indirect effect and its se.
suppressMessages(library(survival))
arguments <- commandArgs(TRUE)
data <- read.csv(arguments[1])
horizon <- as.numeric(arguments[2])

effects <- function(rows) {
  mediator <- lm(m ~ x + z, rows)
  cox <- coxph(Surv(y, event) ~ strata(x) + m + I(x * m) + z, rows)
  baseline <- basehaz(cox, centered = FALSE)
  slope <- coef(cox)
  surviving <- function(a, b) {
    m <- rows$m + coef(mediator)["x"] * (b - rows$x)
    hazard <- max(baseline$hazard[baseline$strata == paste0("x=", a) & baseline$time <= horizon])
    mean(exp(-hazard * exp((slope["m"] + a * slope["I(x * m)"]) * m + slope["z"] * rows$z)))
  }
  diff(c(surviving(0, 0), surviving(1, 0), surviving(1, 1)))
}

set.seed(0)
seconds <- system.time({
  estimate <- effects(data)
  draws <- replicate(1000, effects(data[sample(nrow(data), replace = TRUE), ]))
})[["elapsed"]]
cat(seconds, estimate[2], sd(draws[2, ]))
