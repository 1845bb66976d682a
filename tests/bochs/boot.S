/* A 64 KiB BIOS: from reset to 64-bit mode with AVX-512 enabled, then one call to the loaded image. */
    .set BASE, 0xf0000
    .set TABLES, 0x8000           /* three pages: PML4, PDPT, page directory */
    .set IMAGE, 0x100000
    .set STACK, 0x3f00000

    .code16
origin:
    cli
    mov $0x02, %al                /* open the A20 gate */
    out %al, $0x92
    xor %ax, %ax
    mov %ax, %ds
    mov $TABLES, %bx              /* Bochs's memory does not always start as zeros */
clear:
    movl $0, (%bx)
    add $4, %bx
    cmp $(TABLES + 0x3000), %bx
    jb clear
    movl $(TABLES + 0x1003), TABLES
    movl $(TABLES + 0x2003), TABLES + 0x1000
    mov $(TABLES + 0x2000), %bx   /* map the first 64 MiB to itself, in 2 MiB pages */
    mov $0x83, %eax
map:
    mov %eax, (%bx)
    add $8, %bx
    add $(2 << 20), %eax
    cmp $(64 << 20), %eax
    jb map
    mov $TABLES, %eax
    mov %eax, %cr3
    mov $(1 << 5 | 1 << 9 | 1 << 10 | 1 << 18), %eax   /* PAE, OSFXSR, OSXMMEXCPT, OSXSAVE */
    mov %eax, %cr4
    mov $0xc0000080, %ecx         /* EFER: long mode */
    mov $(1 << 8), %eax
    xor %edx, %edx
    wrmsr
    lgdtl %cs:(descriptor - origin)
    mov $(1 << 31 | 1 << 4 | 1 << 1 | 1), %eax         /* paging and protection at once */
    mov %eax, %cr0
    ljmpl $8, $(BASE + wide - origin)

    .code64
wide:
    mov $0xe7, %eax               /* XCR0: x87, SSE, AVX and the three AVX-512 states */
    xor %ecx, %ecx
    xor %edx, %edx
    xsetbv
    mov $STACK, %esp
    mov $IMAGE, %eax
    call *%rax
    xchg %bx, %bx                 /* Bochs stops here, in its debugger */
    hlt

    .balign 8
segments:
    .quad 0, 0x00209b0000000000
descriptor:
    .word 15
    .long BASE + segments - origin

    .org 0xfff0
    .code16
    ljmp $(BASE >> 4), $0
    .org 0x10000
