"""The teacher in Keras 3. `keras.toml` calls `load`."""

import os
from pathlib import Path

os.environ["KERAS_BACKEND"] = "torch"  # read when Keras is first imported

import keras
import numpy as np
from keras import layers

MODEL = Path(__file__).parent / "out" / "teacher.keras"


def train(images: np.ndarray, labels: np.ndarray, epochs: int) -> None:
    model = keras.Sequential([keras.Input((28, 28)), layers.Reshape((28, 28, 1))])
    for width in 32, 64, 128:
        model.add(layers.Conv2D(width, 3, padding="same", activation="relu"))
        model.add(layers.MaxPooling2D())
    for layer in layers.Flatten(), layers.Dropout(0.3), layers.Dense(10, activation="softmax"):
        model.add(layer)
    model.compile("adamw", "sparse_categorical_crossentropy")
    model.fit(images, labels, batch_size=64, epochs=epochs, verbose=2)
    model.save(MODEL)


def load() -> keras.Model:
    return keras.saving.load_model(MODEL, compile=False)
