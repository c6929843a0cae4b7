# PROCESS model 58: both stages are moderated.
data: ../data/workplace.csv
treatment: workload
mediators: [strain]
outcome: exhaustion
covariates: [tenure]
moderator: support
equations:
  strain: workload * support + tenure
  exhaustion: workload + strain * support + tenure
