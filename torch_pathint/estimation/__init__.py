"""What people do with data: fit parameters, predict, check residuals, and filter online."""
