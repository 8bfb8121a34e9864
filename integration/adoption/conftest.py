pytest_plugins = ["gateway_process"]
