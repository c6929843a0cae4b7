# Bollen's model under lavaan's bootstrap. Writes the data, and prints the seconds, the indirect effect and its se.
suppressMessages(library(lavaan))
write.csv(PoliticalDemocracy, commandArgs(TRUE)[1], row.names = FALSE)
model <- "
  ind60 =~ x1 + x2 + x3
  dem60 =~ y1 + y2 + y3 + y4
  dem65 =~ y5 + y6 + y7 + y8
  dem60 ~ a * ind60
  dem65 ~ ind60 + b * dem60
  indirect := a * b
"
set.seed(0)
seconds <- system.time(fit <- suppressWarnings(sem(model, PoliticalDemocracy, se = "bootstrap", bootstrap = 1000)))
found <- parameterEstimates(fit)
cat(seconds[["elapsed"]], unlist(found[found$label == "indirect", c("est", "se")]))
