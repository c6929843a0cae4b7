# NHEFS: does weight gain carry part of what quitting smoking does to the risk of death?
data: ../data/nhefs.csv
treatment: quit_smoking
mediators: [weight_change_kg]
outcome: months_survived
equations:
  months_survived: {event: died_by_1992}
horizon: [60, 120]
outcome_level: "yes"
covariates: [sex, race, age, education, cigarettes_per_day, years_smoked, exercise, activity, weight_1971_kg]
labels:
  quit_smoking: quitting smoking
  weight_change_kg: weight change
  months_survived: time to death
  died_by_1992: death
  cigarettes_per_day: cigarettes a day
  years_smoked: years smoked
  weight_1971_kg: weight in 1971
units: {months_survived: months, weight_change_kg: kg, weight_1971_kg: kg}
