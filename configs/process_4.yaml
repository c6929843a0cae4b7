# PROCESS model 4: one mediator.
data: ../data/workplace.csv
treatment: workload
mediators: [strain]
outcome: exhaustion
covariates: [tenure]
equations:
  strain: workload + tenure
  exhaustion: workload + strain + tenure
