"""epifuse beside its peers. Run `PYTHONPATH=<build>/python python -m bench --help`."""
