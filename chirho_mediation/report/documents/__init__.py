"""The report to submit, with its supplement and a checklist, each as a web page and a Word document."""
