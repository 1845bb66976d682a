/* Which CPUs this process may use, and how many threads they can feed. core/cpus.py does the same. */
#ifndef SYSTEM_ROOT
#define SYSTEM_ROOT "" /* tests put made-up /proc and /sys folders elsewhere */
#endif

enum { MOST_THREADS = 1024, LONGEST_PATH = 4096 };

/* NULL unless the program has OpenMP. */
__attribute__((weak)) int omp_get_num_places(void), omp_get_max_threads(void), omp_get_num_procs(void);
__attribute__((weak)) int omp_get_place_num_procs(int place);
__attribute__((weak)) void omp_get_place_proc_ids(int place, int *ids);

/* Under OMP_PROC_BIND, OpenMP pins the main thread as it loads; its places still cover what was allowed. */
static cpu_set_t allowed_cpus(void) {
    cpu_set_t cpus;
    if (sched_getaffinity(getpid(), sizeof cpus, &cpus)) memset(&cpus, 255, sizeof cpus);
    for (int place = 0; omp_get_num_places && place < omp_get_num_places(); place++) {
        int count = omp_get_place_num_procs(place), ids[count + 1];
        omp_get_place_proc_ids(place, ids);
        while (count--) CPU_SET(ids[count], &cpus);
    }
    return cpus;
}

/* The first `count` numbers of a file. Those that aren't there are left as they were. */
static void read_numbers(const char *folder, const char *name, long long *numbers, int count) {
    char path[3 * LONGEST_PATH];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    for (int i = 0; file && i < count && fscanf(file, "%lld", &numbers[i]) == 1;) i++;
    if (file) fclose(file);
}

static int capped_by_quota(int cpus, const char *folder) {
    long long share[2] = {0, 0}; /* so much time in each period */
    read_numbers(folder, "cpu.max", share, 2);
    read_numbers(folder, "cpu.cfs_quota_us", &share[0], 1);
    read_numbers(folder, "cpu.cfs_period_us", &share[1], 1);
    return share[0] > 0 && share[1] > 0 && share[0] < cpus * share[1] ? (share[0] - 1) / share[1] + 1 : cpus;
}

/* A quota on any ancestor of the group holds too. A container sees its own group as the root. */
static int capped_by_groups(int cpus) {
    char line[LONGEST_PATH], folder[2 * LONGEST_PATH], names[LONGEST_PATH + 2];
    FILE *groups = fopen(SYSTEM_ROOT "/proc/self/cgroup", "re");
    while (groups && fgets(line, sizeof line, groups)) {
        char *controllers = strchr(line, ':'), *path = controllers ? strchr(++controllers, ':') : NULL;
        if (!path) continue;
        *path++ = 0;
        path[strcspn(path, "\n")] = 0;
        snprintf(names, sizeof names, ",%s,", controllers);
        if (*controllers && !strstr(names, ",cpu,")) continue;
        for (char *end = path + strlen(path); end; end = strrchr(path, '/')) {
            *end = 0;
            snprintf(folder, sizeof folder, SYSTEM_ROOT "/sys/fs/cgroup%s%s", *controllers ? "/cpu" : "", path);
            cpus = capped_by_quota(cpus, folder);
        }
    }
    if (groups) fclose(groups);
    return cpus;
}

int convsmith_usual_threads(void) {
    static atomic_int known;
    if (!known) {
        cpu_set_t cpus = allowed_cpus();
        const char *asked = getenv("OMP_NUM_THREADS");
        known = asked && atoi(asked) > 0 ? atoi(asked) : capped_by_groups(CPU_COUNT(&cpus));
    }
    int was_set = omp_get_max_threads && omp_get_max_threads() != omp_get_num_procs();
    int threads = was_set ? omp_get_max_threads() : known;
    return threads < MOST_THREADS ? threads : MOST_THREADS;
}
