"""Feature selection and prediction on tables."""
