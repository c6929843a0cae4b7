# A simulated family intervention with two binary mediators, missing values and known true effects.
data: ../data/family_intervention.csv
treatment: intervention
mediators: [deviant_peers, substance_use]
outcome: disorder
covariates: [gender, conflict]
