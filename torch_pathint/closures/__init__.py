"""Estimators that carry moments in place of the whole law: closures, mean field, ensembles."""
