"""Result presentation: confidence intervals, tables, figure styles and HTML pages."""
