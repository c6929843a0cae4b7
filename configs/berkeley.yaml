# Berkeley admissions, 1973: how much of the gender gap runs through the choice of department?
data: ../data/berkeley.csv
treatment: gender
control: Male
treated: Female
mediators: [department]
outcome: admitted
