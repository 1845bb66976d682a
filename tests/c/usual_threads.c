#include "runtime.c"

int main(void) { return printf("%d\n", convsmith_usual_threads()) < 0; }
