# PyTorch's tensors for the kernels, through their public methods alone.
#
# A call on one frame reads six tensors or more. In Python, that would take half of its time.


@cython.final
cdef class Loan:
    """Read-only rows in a storage, which it holds even if their tensor is given another."""

    cdef object storage
    cdef char* data
    cdef Py_ssize_t size
    cdef Py_ssize_t[2] sizes, strides
    cdef readonly object shape, dtype  # no shape for all the bytes of the storage

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.size, True, flags)
        if self.shape is not None:
            view.itemsize, view.ndim = self.strides[1], 2
            view.shape, view.strides = self.sizes, self.strides


cdef Loan whole_storage(dict dtypes, tensor):
    cdef Loan loan = Loan.__new__(Loan)
    loan.dtype = dtypes.get(tensor.dtype)
    if loan.dtype is None or not tensor.is_cpu:
        raise TypeError(f"cannot read a tensor of {tensor.dtype} on the device {tensor.device}")
    loan.storage = tensor.untyped_storage()
    try:
        loan.data = <char*><uintptr_t>loan.storage.data_ptr()
    except RuntimeError:  # a storage without memory may refuse to give its address
        assert tensor.data_ptr() == 0
    loan.size = loan.storage.nbytes()
    return loan


def view_tensor(dict dtypes, tensor):
    cdef Loan loan = whole_storage(dtypes, tensor)
    shape, dtype = tensor.shape, loan.dtype
    cdef bint is_unstored = loan.data == NULL and loan.size > 0  # as some zeros of autograd's are
    if is_unstored or 0 in shape:
        return np.zeros(shape, dtype)
    strides = None if tensor.is_contiguous() else [n * dtype.itemsize for n in tensor.stride()]
    try:
        if loan.size == 0:  # which NumPy would take for a size that it need not check
            raise ValueError("it is empty")
        array = ndarray(shape, dtype, loan, tensor.storage_offset() * dtype.itemsize, strides)
    except (TypeError, ValueError) as error:
        raise RuntimeError(
            f"a tensor of shape {tuple(shape)} must lie within its storage, got one of "
            f"{loan.size} bytes: was it freed or resized?"
        ) from error
    return np.negative(array) if tensor.is_neg() else array  # PyTorch has put that off


cpdef borrow_tensor(dict dtypes, tensor):
    cdef Loan loan = whole_storage(dtypes, tensor)
    loan.shape = tuple(tensor.shape)
    cdef Py_ssize_t itemsize = loan.dtype.itemsize, size = itemsize, width = 1
    for width in <tuple>loan.shape:
        size *= width
    cdef Py_ssize_t offset = <Py_ssize_t>tensor.storage_offset() * itemsize
    cdef bint is_stored = loan.data != NULL and 0 < size <= loan.size - offset
    cdef bint is_aligned = <uintptr_t>loan.data % itemsize == 0
    if not (is_stored and is_aligned and tensor.is_contiguous()) or tensor.is_neg():
        return view_tensor(dtypes, tensor).copy()
    loan.data, loan.size = loan.data + offset, size
    loan.sizes, loan.strides = [size // itemsize // width, width], [width * itemsize, itemsize]
    return loan


def copy_tensor(dict dtypes, tensor):
    numbers = borrow_tensor(dtypes, tensor)
    if type(numbers) is not Loan:
        return numbers
    cdef Loan loan = numbers
    array = numpy_empty(loan.shape, loan.dtype)
    memcpy(view_of(array).data, loan.data, loan.size)
    return array


def borrow_cells(dict dtypes, tensors, dict shapes, dtype):
    if len(tensors) != sum([len(cell) - (<tuple>cell).count(None) for cell in shapes.values()]):
        raise RuntimeError("num_layers, bidirectional, bias and proj_size must match the weights")
    remaining, cells = iter(tensors), []
    for suffix, cell in shapes.items():
        weights = []
        for shape in <tuple>cell:
            weight = shape and borrow_tensor(dtypes, next(remaining))
            if shape and (weight.shape != shape or weight.dtype is not dtype):
                check_tensor(cell._fields[len(weights)] + suffix, weight, shape, dtype)
            weights.append(weight)
        cells.append(cell._make(weights))
    return cells


cpdef check_tensor(name, numbers, shape, dtype):
    if numbers.shape != shape:
        raise RuntimeError(f"{name} must have shape {shape}, got {numbers.shape}")
    if numbers.dtype != dtype:
        raise RuntimeError(f"{name} must have the input's dtype, {dtype}, got {numbers.dtype}")
