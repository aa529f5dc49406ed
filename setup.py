from pathlib import Path

from setuptools import find_packages, setup

# tensorflow-datasets imports importlib-resources without declaring it.
TFDS = ["array-record", "importlib-resources", "tensorflow-datasets>=4.9.9"]
DATASETS = "datasets>=5.2"
# Some of its scorers execute the answer. rlx/tasks/reasoning_gym/reward.py names those of this version.
REASONING_GYM = "reasoning-gym==0.1.25"
# gymnax holds it below 1.4. Pillow writes the GIF of `rlx eval --video`.
GYMNASIUM = ["gymnasium[classic-control,mujoco]>=1.3", "pillow>=10"]
MINARI = "minari[hdf5]>=0.6"

setup(
    name="rlx",
    version="0.2.0",
    description="Reinforcement learning in JAX and Flax, from value iteration to language models",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    author="The rlx developers",
    license_expression="Apache-2.0",
    license_files=["LICENSE"],
    keywords=["reinforcement learning", "language models", "JAX", "Flax", "GRPO", "PPO", "RLHF"],
    classifiers=[
        "Development Status :: 3 - Alpha",
        "Intended Audience :: Science/Research",
        "Programming Language :: Python :: 3.11",
        "Programming Language :: Python :: 3.12",
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
        "Typing :: Typed",
    ],
    python_requires=">=3.11",
    packages=find_packages(include=["rlx", "rlx.*"]),
    package_data={"rlx": ["py.typed"], "rlx.viewer": ["page/*"]},
    entry_points={"console_scripts": ["rlx = rlx.cli:main"]},
    install_requires=[
        "bokeh>=3.9,<4",  # Only for its JavaScript, which `rlx view` puts into the page.
        "chex>=0.1.90",
        "etils[epath]>=1.13",
        "filelock>=3.15",
        "flax>=0.12.8",
        "fsspec>=2025.3",
        "huggingface-hub>=1.0",
        "jax>=0.10.2,<0.12.2",  # Flax 0.12.12 cannot be imported beside 0.12.2.
        "jinja2>=3.1.6",
        "jsonschema>=4.23",
        "math-verify>=0.9",
        "matplotlib>=3.9",
        "numpy>=2.0",
        "optax>=0.2.6",
        "orbax-checkpoint>=0.12",
        "packaging>=24",
        "pandas>=2.2",
        "pyarrow>=18",
        "pydantic>=2.10",
        "pydantic-core",  # At the version that pydantic pins.
        "PyYAML>=6.0",
        "rapidfuzz>=3.9",
        "referencing>=0.30",
        "rich>=14.0",
        "safetensors>=0.6",
        "scipy>=1.15",
        "sympy>=1.13",
        "tokenizers>=0.22,<1",  # 1.0 has another interface, and transformers cannot be installed beside it.
        "transformers>=5.27,<6",  # Only for tools' schemas and for parsing calls, which need no PyTorch.
    ],
    extras_require={
        "cuda": ["jax[cuda13]"],
        "tpu": ["jax[tpu]"],
        "control": ["gymnax>=1.1"],  # It needs a JAX below 0.12.
        "gymnasium": GYMNASIUM,
        "minari": [MINARI, *GYMNASIUM],
        "gcs": ["gcsfs"],
        "datasets": [DATASETS],
        "reasoning-gym": [REASONING_GYM],
        "tfds": TFDS,
        "slurm": ["submitit>=1.5"],
        "tensorboard": ["tensorboardX>=2.6"],
        "wandb": ["wandb>=0.32"],
        "test": [
            "colorspacious",
            "hypothesis",
            "pytest",
            "pytest-xdist",
            "selenium>=4.30",
            "submitit>=1.5",
            "tensorboard",
            "tensorboardX>=2.6",
            "wandb>=0.32",
            DATASETS,
            MINARI,
            *GYMNASIUM,
            REASONING_GYM,
            *TFDS,
        ],
        "docs": ["mkdocs>=1.6,<2", "mkdocs-material>=9.6", "mkdocstrings[python]>=1.0"],
        "dev": ["import-linter", "mypy", "pandas-stubs", "ruff", "types-jsonschema", "types-PyYAML"],
    },
)
