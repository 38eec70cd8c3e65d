# PyTorch's tensors as NumPy arrays, through their public methods alone.
#
# A call on one frame reads six tensors or more. In Python, that would take half of its time.

cdef object numpy_zeros = np.zeros


@cython.final
cdef class Loan:
    """The bytes of a storage, which it holds even if its tensor is given another."""

    cdef object storage
    cdef char* data
    cdef Py_ssize_t size

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.size, True, flags)


def view_tensor(dict dtypes, bint for_kernels, tensor):
    dtype = dtypes.get(tensor.dtype)
    if dtype is None or not tensor.is_cpu:
        raise TypeError(f"cannot read a tensor of {tensor.dtype} on the device {tensor.device}")
    cdef Py_ssize_t itemsize = dtype.itemsize
    # None of these calls lets another thread run, so they describe one and the same storage.
    cdef Loan loan = Loan.__new__(Loan)
    loan.storage = tensor.untyped_storage()
    loan.data = <char*><uintptr_t>loan.storage.data_ptr()
    loan.size = loan.storage.nbytes()
    shape = tensor.shape
    cdef Py_ssize_t offset = tensor.storage_offset() * itemsize
    strides = None if tensor.is_contiguous() else [step * itemsize for step in tensor.stride()]

    cdef bint is_unstored = loan.data == NULL and loan.size > 0  # as some zeros of autograd's are
    if is_unstored or 0 in shape:
        return numpy_zeros(shape, dtype)
    try:
        if loan.size == 0:  # which NumPy would take for a size that it need not check
            raise ValueError("it is empty")
        array = ndarray(shape, dtype, loan, offset, strides)
    except (TypeError, ValueError) as error:
        raise RuntimeError(
            f"a tensor of shape {tuple(shape)} must lie within its storage, got one of "
            f"{loan.size} bytes: was it freed or resized?"
        ) from error
    if tensor.is_neg():  # a negation that PyTorch has yet to carry out
        return np.negative(array, order="C")
    cdef bint is_plain = strides is None and <uintptr_t>loan.data % itemsize == 0
    return array if is_plain or not for_kernels else array.copy()
