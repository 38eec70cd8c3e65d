"""What every layer has: its options, its weights, and their ways into files and pickles."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

from numpy.typing import DTypeLike

from .._checks import Array
from .._formats import saving
from .._formats.files import FilePath
from .._quantized import Matrix, as_reals, dtype_name, from_stored, to_stored
from .._weights import checked_copies, random_weights

LayerT = TypeVar("LayerT", bound="BaseLayer")


class BaseLayer:
    """Packed weights and no sequence state, so any number of threads can share a layer."""

    __slots__ = ("__dict__", "__weakref__", "_spec")
    _kind: ClassVar[str]
    _sizes: ClassVar[tuple[str, ...]]  # the constructor's arguments that have no default
    _spec: Any  # the subclass's own kind of `LayerSpec`

    @classmethod
    def _make_spec(cls, config: Mapping[str, Any]) -> Any:
        """Checks the constructor's arguments, and returns them as the layer's spec."""
        raise NotImplementedError

    def _pack(self, weights: dict[str, Matrix]) -> None:
        """Takes over checked weights, in one assignment, as other threads may be in a call."""
        raise NotImplementedError

    def _weights(self) -> dict[str, Matrix]:
        """Returns the weights that `_pack` was given, without copying them."""
        raise NotImplementedError

    def _start(self, spec: Any, weights: Mapping[str, Any] | None, rng: Any = None) -> None:
        self._spec = spec
        self.load_state_dict(random_weights(spec, rng) if weights is None else weights)

    @classmethod
    def _from_weights(
        cls: type[LayerT], config: Mapping[str, Any], weights: Mapping[str, Any]
    ) -> LayerT:
        layer = cls.__new__(cls)
        layer._start(cls._make_spec(config), weights)
        return layer

    @property
    def config(self) -> dict[str, Any]:
        """The constructor's arguments, except `rng`, as a new dict.

        `type(layer)(**layer.config)` makes a layer with the same formulas and new random weights.
        """
        return dict(self._spec.config())

    def state_dict(self) -> dict[str, Array]:
        """Returns copies of the weights.

        Returns
        -------
        weights : dict of str to ndarray
            The weights, with PyTorch's names, shapes and order of gates. A quantised layer converts
            its integers back to float32. Editing these arrays does not change the layer.
        """
        return {name: as_reals(array) for name, array in self._weights().items()}

    def load_state_dict(self, mapping: Mapping[str, Any]) -> None:
        """Replaces all the weights. This is the only way to change them.

        Parameters
        ----------
        mapping : mapping of str to array_like
            Arrays or PyTorch tensors, with exactly the names and shapes that `state_dict` gives.
            The layer copies them into its own dtype. A quantised layer quantises them anew.

        Notes
        -----
        If this method raises an error, the layer keeps all its old weights. Calls that are under
        way in other threads finish with the old weights.
        """
        self._pack(checked_copies(self._spec, mapping))

    def save(self, path: FilePath) -> None:
        """Writes the layer to a file that `cyops.load` reads, as `cyops.save` does.

        Parameters
        ----------
        path : str, bytes or path-like
            The file's exact name. No suffix is added. After an error, an old file is still whole.
        """
        saving.write_layer(path, self._saved())

    def _saved(self) -> saving.SavedLayer:
        return saving.SavedLayer(self._spec, self._weights())

    def _quantized(self: LayerT, dtype: DTypeLike, **options: Any) -> LayerT:
        options |= {"weight_dtype": dtype_name("dtype", dtype), "dtype": "float32"}
        layer = self._from_weights(self.config | options, self.state_dict())
        vars(layer).update(vars(self))
        return layer

    def _check_trainable(self) -> None:
        if self._spec.weight_dtype:
            raise ValueError(
                f"vjp needs float weights, got {self._spec.weight_dtype}: train the float layer, "
                "and quantize it afterwards"
            )

    def __getstate__(self) -> dict[str, Any]:
        return {
            "config": self.config,
            "weights": to_stored(self._weights()),
            "attributes": vars(self),  # a subclass's or the user's; cyops's own are in slots
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._start(self._make_spec(state["config"]), from_stored(state["weights"]))
        vars(self).update(state.get("attributes", {}))

    def __repr__(self) -> str:
        defaults = self._make_spec(dict.fromkeys(self._sizes, 1)).config()
        config = self.config
        sizes = [str(config.pop(name)) for name in self._sizes]
        options = [
            f"{name}={value!r}" for name, value in config.items() if value != defaults.get(name)
        ]
        return f"{type(self).__name__}({', '.join(sizes + options)})"
