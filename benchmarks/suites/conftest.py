import json
import random
import time

began = {}


def pytest_runtest_logstart(nodeid):
    began[nodeid] = time.perf_counter()
    with open("began", "w") as file:
        print(time.time(), file=file)


def pytest_runtest_logfinish(nodeid):
    name = nodeid.partition("::")[2].rstrip("-0123456789]")
    with open("figures", "a") as file:
        print(json.dumps([name, time.perf_counter() - began[nodeid]]), file=file)


def pytest_addoption(parser):
    parser.addoption("--shuffle", type=int, help="seed of the tests' order")


def pytest_collection_modifyitems(config, items):
    if config.option.shuffle is not None:
        random.Random(config.option.shuffle).shuffle(items)
