"""The works that a report may cite."""

REFERENCES = {
    "Abadie, 2003": (
        "Abadie A. Semiparametric instrumental variable estimation of treatment response models. Journal of "
        "Econometrics 2003; 113: 231-263."
    ),
    "Anderson and Rubin, 1949": (
        "Anderson TW, Rubin H. Estimation of the parameters of a single equation in a complete system of "
        "stochastic equations. Annals of Mathematical Statistics 1949; 20: 46-63."
    ),
    "Balke and Pearl, 1997": (
        "Balke A, Pearl J. Bounds on treatment effects from studies with imperfect compliance. Journal of the"
        " American Statistical Association 1997; 92: 1171-1176."
    ),
    "Bartlett et al., 2015": (
        "Bartlett JW, Seaman SR, White IR, Carpenter JR. Multiple imputation of covariates by fully conditional "
        "specification: accommodating the substantive model. Statistical Methods in Medical Research 2015; 24: 462-487."
    ),
    "Bauer et al., 2006": (
        "Bauer DJ, Preacher KJ, Gil KM. Conceptualizing and testing random indirect effects and moderated "
        "mediation in multilevel models: new procedures and recommendations. Psychological Methods 2006; 11: "
        "142-163."
    ),
    "Bingham et al., 2019": (
        "Bingham E, Chen JP, Jankowiak M, et al. Pyro: deep universal probabilistic programming. Journal of "
        "Machine Learning Research 2019; 20(28): 1-6."
    ),
    "Cro et al., 2020": (
        "Cro S, Morris TP, Kenward MG, Carpenter JR. Sensitivity analysis for clinical trials with missing continuous "
        "outcome data using controlled multiple imputation: a practical guide. Statistics in Medicine 2020; 39: "
        "2815-2842."
    ),
    "Daniel et al., 2015": (
        "Daniel RM, De Stavola BL, Cousens SN, Vansteelandt S. Causal mediation analysis with multiple "
        "mediators. Biometrics 2015; 71: 1-14."
    ),
    "Haneuse and Rotnitzky, 2013": (
        "Haneuse S, Rotnitzky A. Estimation of the effect of interventions that modify the received "
        "treatment. Statistics in Medicine 2013; 32: 5260-5277."
    ),
    "Hayes, 2015": (
        "Hayes AF. An index and test of linear moderated mediation. Multivariate Behavioral Research 2015; "
        "50: 1-22."
    ),
    "Imai et al., 2010": (
        "Imai K, Keele L, Yamamoto T. Identification, inference and sensitivity analysis for causal mediation"
        " effects. Statistical Science 2010; 25: 51-71."
    ),
    "Jackson and VanderWeele, 2018": (
        "Jackson JW, VanderWeele TJ. Decomposition analysis to identify intervention targets for reducing "
        "disparities. Epidemiology 2018; 29: 825-835."
    ),
    "Lee et al., 2021": (
        "Lee H, Cashin AG, Lamb SE, et al. A guideline for reporting mediation analyses of randomized trials "
        "and observational studies: the AGReMA statement. JAMA 2021; 326: 1045-1056."
    ),
    "MacKinnon and White, 1985": (
        "MacKinnon JG, White H. Some heteroskedasticity-consistent covariance matrix estimators with improved"
        " finite sample properties. Journal of Econometrics 1985; 29: 305-325."
    ),
    "Mitchell and Beauchamp, 1988": (
        "Mitchell TJ, Beauchamp JJ. Bayesian variable selection in linear regression. Journal of the American"
        " Statistical Association 1988; 83: 1023-1032."
    ),
    "Pearl, 1995": ("Pearl J. Causal diagrams for empirical research. Biometrika 1995; 82: 669-688."),
    "Pearl, 2001": (
        "Pearl J. Direct and indirect effects. Proceedings of the Seventeenth Conference on Uncertainty in "
        "Artificial Intelligence 2001; 411-420."
    ),
    "Preacher et al., 2007": (
        "Preacher KJ, Rucker DD, Hayes AF. Addressing moderated mediation hypotheses: theory, methods, and "
        "prescriptions. Multivariate Behavioral Research 2007; 42: 185-227."
    ),
    "Robins, 1986": (
        "Robins JM. A new approach to causal inference in mortality studies with a sustained exposure period:"
        " application to control of the healthy worker survivor effect. Mathematical Modelling 1986; 7: "
        "1393-1512."
    ),
    "Rubin, 1976": ("Rubin DB. Inference and missing data. Biometrika 1976; 63: 581-592."),
    "Rubin, 1981": ("Rubin DB. The Bayesian bootstrap. Annals of Statistics 1981; 9: 130-134."),
    "Rubin, 1987": ("Rubin DB. Multiple Imputation for Nonresponse in Surveys. New York: Wiley; 1987."),
    "Smith and VanderWeele, 2019": (
        "Smith LH, VanderWeele TJ. Mediational E-values: approximate sensitivity analysis for unmeasured "
        "mediator-outcome confounding. Epidemiology 2019; 30: 835-837."
    ),
    "Tchetgen Tchetgen and Shpitser, 2012": (
        "Tchetgen Tchetgen EJ, Shpitser I. Semiparametric theory for causal mediation analysis: efficiency "
        "bounds, multiple robustness and sensitivity analysis. Annals of Statistics 2012; 40: 1816-1845."
    ),
    "VanderWeele, 2014": (
        "VanderWeele TJ. A unification of mediation and interaction: a 4-way decomposition. Epidemiology "
        "2014; 25: 749-761."
    ),
    "VanderWeele and Tchetgen Tchetgen, 2017": (
        "VanderWeele TJ, Tchetgen Tchetgen EJ. Mediation analysis with time varying exposures and mediators. "
        "Journal of the Royal Statistical Society, Series B 2017; 79: 917-938."
    ),
    "VanderWeele et al., 2014": (
        "VanderWeele TJ, Vansteelandt S, Robins JM. Effect decomposition in the presence of an "
        "exposure-induced mediator-outcome confounder. Epidemiology 2014; 25: 300-306."
    ),
    "Vansteelandt and Daniel, 2017": (
        "Vansteelandt S, Daniel RM. Interventional effects for mediation analysis with multiple mediators. "
        "Epidemiology 2017; 28: 258-265."
    ),
    "White et al., 2011": (
        "White IR, Royston P, Wood AM. Multiple imputation using chained equations: issues and guidance for practice. "
        "Statistics in Medicine 2011; 30: 377-399."
    ),
}


def cited_in(text: str) -> list[str]:
    return [work for cited, work in REFERENCES.items() if f"({cited})" in text]
