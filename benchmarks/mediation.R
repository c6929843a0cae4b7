# R's side of a benchmark.
#
#   Rscript mediation.R export NAME TABLE
#   Rscript mediation.R time TABLE SIMS TREATMENT MEDIATOR_FORMULA FAMILY OUTCOME_FORMULA FAMILY
#   Rscript mediation.R lavaan TABLE SIMS

if (!suppressMessages(require(mediation, quietly = TRUE))) {
  stop(
    "this R lacks the mediation package. Run `micromamba create -p DIR -c conda-forge r-mediation` ",
    "and set RSCRIPT=DIR/bin/Rscript.",
    call. = FALSE
  )
}

export_table <- function(name, path) {
  data(list = name, package = "mediation", envir = environment())
  write.csv(get(name), path, row.names = FALSE)
}

fit <- function(formula, family, table) {
  if ("|" %in% all.names(formula)) {
    # mediate reads the family from the text of the call.
    return(eval(bquote(lme4::glmer(.(formula), family = .(as.name(family)), data = table))))
  }
  if (family == "gaussian") lm(formula, data = table) else glm(formula, family = family, data = table)
}

time_mediate <- function(path, sims, treatment, mediator_formula, mediator_family,
                         outcome_formula, outcome_family) {
  table <- read.csv(path)
  mediator_formula <- as.formula(mediator_formula)
  outcome_formula <- as.formula(outcome_formula)
  set.seed(0)
  seconds <- system.time({
    mediator_model <- fit(mediator_formula, mediator_family, table)
    outcome_model <- fit(outcome_formula, outcome_family, table)
    result <- mediate(
      mediator_model, outcome_model,
      treat = treatment, mediator = all.vars(mediator_formula)[1], sims = as.integer(sims)
    )
  })[["elapsed"]]
  # d1 is the indirect effect with the treatment held at 1, which is our tnie.
  cat(sprintf(
    '{"seconds": %.3f, "indirect": %.8g, "versions": "R %s, mediation %s"}\n',
    seconds, result$d1, format(getRversion()), format(packageVersion("mediation"))
  ))
}

time_lavaan <- function(path, sims) {
  table <- read.csv(path)
  model <- "job_seek ~ a * treat + econ_hard + sex + age
            depress2 ~ treat + b * job_seek + econ_hard + sex + age
            indirect := a * b"
  loadNamespace("lavaan")
  set.seed(0)
  seconds <- system.time(
    result <- lavaan::sem(model, data = table, se = "bootstrap", bootstrap = as.integer(sims))
  )[["elapsed"]]
  cat(sprintf(
    '{"seconds": %.3f, "indirect": %.8g, "versions": "lavaan %s"}\n',
    seconds, prod(lavaan::coef(result)[c("a", "b")]), format(packageVersion("lavaan"))
  ))
}

arguments <- commandArgs(trailingOnly = TRUE)
command <- list(export = export_table, time = time_mediate, lavaan = time_lavaan)[[arguments[1]]]
invisible(do.call(command, as.list(arguments[-1])))
