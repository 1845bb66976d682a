const char *PUBLIC(describe)(int status) {
    static const char *const texts[] = {
        "ok",
        "this machine can't run any of the library's builds",
        "a pointer is NULL, a name is wrong, or the batch, the thread count or the quantization is out of range",
        "out of memory",
        "the device or its driver failed",
        "a size is too small for a window, past the limits, or not one that the model takes",
    };
#ifdef CHECKS
    if (status >= STATUS(BAD_INDEX) && status < STATUS(BAD_INDEX) + CHECKS) return check_faults[status - STATUS(BAD_INDEX)];
#endif
    return status >= 0 && status < STATUS(BAD_INDEX) ? texts[status] : "unknown status";
}
