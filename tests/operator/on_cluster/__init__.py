"""Tests of the operator as the chart runs it. They are a package so that their cluster ends with them."""
