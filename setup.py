from setuptools import find_packages, setup

# configs/ ships inside the package, so that `mpiunlearn run demo` works from a wheel.
setup(
    packages=[*find_packages(include=["mpiunlearn*"]), "mpiunlearn.configs"],
    package_dir={"mpiunlearn.configs": "configs"},
)
