# A simulated diary study: days within people, whose paths differ, with known true effects.
data: ../data/diary.csv
treatment: conflict
mediators: [rumination]
outcome: sleep_minutes
cluster: person
labels: {sleep_minutes: sleep}
units: {sleep_minutes: minutes}
