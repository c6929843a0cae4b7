# PROCESS model 6: two mediators in series.
data: ../data/workplace.csv
treatment: workload
mediators: [strain, sleep]
outcome: exhaustion
covariates: [tenure]
ordered: true
equations:
  strain: workload + tenure
  sleep: workload + strain + tenure
  exhaustion: workload + strain + sleep + tenure
