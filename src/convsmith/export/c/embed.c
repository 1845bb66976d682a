/* A file's bytes, and a 0 behind them, as a constant array. */
#define EMBED(label, file)                                                                                     \
    __asm__(".pushsection .rodata\n.balign 64\n" #label ": .incbin \"" file "\"\n.byte 0\n.popsection");      \
    extern const char label[] __attribute__((visibility("hidden")))
