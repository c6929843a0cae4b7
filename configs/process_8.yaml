# PROCESS model 8: the first stage and the direct path are moderated.
data: ../data/workplace.csv
treatment: workload
mediators: [strain]
outcome: exhaustion
covariates: [tenure]
moderator: support
equations:
  strain: workload * support + tenure
  exhaustion: workload * support + strain + tenure
