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
