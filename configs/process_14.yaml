# PROCESS model 14: the second stage is moderated.
data: ../data/workplace.csv
treatment: workload
mediators: [strain]
outcome: exhaustion
covariates: [tenure]
moderator: support
equations:
  strain: workload + tenure
  exhaustion: workload + strain * support + tenure
