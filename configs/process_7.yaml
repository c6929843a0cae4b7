# PROCESS model 7: the first stage is moderated.
data: ../data/workplace.csv
treatment: workload
mediators: [strain]
outcome: exhaustion
covariates: [tenure]
moderator: support
equations:
  strain: workload * support + tenure
  exhaustion: workload + strain + tenure
