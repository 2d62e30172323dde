name: Accuracy alignment

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  align:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - uses: ./
        with:
          requirements: requirements.txt
