# NHEFS: does quitting smoking change systolic blood pressure through weight gain?
data: ../data/nhefs.csv
treatment: quit_smoking
mediators: [weight_change_kg]
outcome: systolic_bp
covariates:
  - sex
  - race
  - age
  - education
  - cigarettes_per_day
  - years_smoked
  - exercise
  - activity
  - weight_1971_kg
labels:
  quit_smoking: quitting smoking
  weight_change_kg: weight change
  systolic_bp: systolic blood pressure
  cigarettes_per_day: cigarettes a day
  years_smoked: years smoked
  weight_1971_kg: weight in 1971
units: {systolic_bp: mmHg, weight_change_kg: kg, weight_1971_kg: kg}
