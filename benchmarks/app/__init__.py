"""The app that the benchmarks run."""

from eachturn import App

app = App()
