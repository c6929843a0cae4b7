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
