# Writes the files in this folder. Run it here, with haven, tibble, data.table, survival and bit64 installed.
library(haven)
study <- tibble::tibble(
  arm = factor(c("placebo", "drug", "drug", NA, "placebo", "drug"), levels = c("placebo", "drug", "unused")),
  pain = ordered(c("low", "high", "mid", "low", NA, "mid"), levels = c("low", "mid", "high")),
  dose = factor(c(10L, 20L, 10L, 20L, 5L, 5L)),
  region = addNA(factor(c("NA", "EU", NA, "NA", "EU", "EU"))),
  age = c(31L, NA, 45L, 52L, 38L, 61L),
  score = structure(c(1.5, 2.25, NA, -4, NaN, 0.125), label = "Pain score"),
  smokes = c(TRUE, FALSE, NA, TRUE, FALSE, FALSE),
  town = c("\u00c5rhus", iconv("K\u00f6ln", "UTF-8", "latin1"), NA, "Oslo", "Oslo", "\u00c5rhus"),
  ward = as.character(c(1L, 2L, NA, 1L, 2L, 3L)),
  sex = labelled(c(1, 2, 2, tagged_na("a"), 1, 2), c(male = 1, female = 2, refused = tagged_na("a"))),
  mood = labelled_spss(c(1, 2, 9, 3, 98, 2), na_values = 9, na_range = c(97, 99)),
  seen = as.Date("2020-01-31") + c(0:4, NA),
  at = as.POSIXct("2020-01-31 12:00:00", tz = "UTC") + 0:5,
  stay = as.difftime(c(1, 2, NA, 0.5, 3, 4), units = "weeks"),
  wait = as.difftime(c(12, 24, 36, NA, 6, 48), units = "hours"),
  id = bit64::as.integer64(c("9007199254740993", "9007199254740992", NA, "3", "3", "4")),
  scaled = scale(1:6, scale = FALSE),
  time = survival::Surv(1:6, c(1, 0, 1, 1, 0, 1)),
  notes = list(1, "a", NULL, 2:3, sum, list()),
  row = 1:6
)
saveRDS(study, "study.rds")
before <- data.table::data.table(x = c(0, 1, 0, 1), y = c(1.5, 2.5, 4, 3))
after <- data.frame(x = c(0, 1, 0, 1), y = c(5, 7, 6, 9), m = c(2, 4, 3, 1), row.names = letters[1:4])
model <- lm(y ~ x, after)
helper <- compiler::cmpfun(function(a) stop("never run"))
save(model, before, helper, after, file = "workspace.RData", compress = "xz")
saveRDS(model, "model.rds", version = 2)
