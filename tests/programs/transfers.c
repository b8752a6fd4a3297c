/* Makes system calls that a signal cuts short, and fails if one returns what it never would alone.
 * The arguments are the CPU seconds for each kind of call, and perhaps the name of the only kind to make. */
#include "burn.h"
#include <errno.h>
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <netinet/in.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/sem.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <termios.h>

/* Every stream repeats `pattern`, so that a byte which is lost or doubled shows. */
enum { SIZE = 1000003, PARTS = 4 };
static char pattern[SIZE], buffer[SIZE];
static const char *kind;
static double seconds;
/* Our end of the channel, and the process at its other end. */
static int channel = -1;
static pid_t peer;

#define EXPECT(result, wanted) expect(#result, (long)(result), (long)(wanted))
#define REPEAT for (double end = cpu_seconds() + seconds; cpu_seconds() < end;)

static void expect(const char *what, long result, long wanted) {
    if (result != wanted) {
        printf("wrong in %s: %s is %ld, not %ld (errno %d)\n", kind, what, result, wanted, errno);
        exit(1);
    }
}

static long or_error(long result) {
    return result < 0 ? -errno : result;
}

/* Uneven parts of `bytes`, one of them empty. */
static struct iovec *parts_of(char *bytes) {
    static struct iovec parts[PARTS];
    parts[0] = (struct iovec){bytes, 300001};
    parts[1] = (struct iovec){bytes, 0};
    parts[2] = (struct iovec){bytes + 300001, 7};
    parts[3] = (struct iovec){bytes + 300008, SIZE - 300008};
    return parts;
}

static void check_and_clear_buffer(void) {
    EXPECT(memcmp(buffer, pattern, SIZE), 0);
    memset(buffer, 0, SIZE);
}

/* What a peer does. */

static void consume(int from) {
    long length, at = 0;
    while ((length = read(from, buffer, (size_t)(SIZE - at < 65536 ? SIZE - at : 65536))) > 0) {
        EXPECT(memcmp(buffer, pattern + at, (size_t)length), 0);
        at = (at + length) % SIZE;
    }
    EXPECT(at, 0);
}

static void consume_one_descriptor_each(int from) {
    for (;;) {
        long descriptors = 0;
        for (long at = 0; at < SIZE;) {
            char control[CMSG_SPACE(sizeof(int))];
            struct iovec rest = {buffer + at, (size_t)(SIZE - at)};
            struct msghdr message = {NULL, 0, &rest, 1, control, sizeof control, 0};
            long length = recvmsg(from, &message, 0);
            if (length <= 0) {
                EXPECT(at, 0);
                return;
            }
            at += length;
            if (message.msg_controllen > 0) {
                int received;
                memcpy(&received, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof received);
                descriptors += close(received) == 0;
            }
        }
        EXPECT(descriptors, 1);
        check_and_clear_buffer();
    }
}

static void produce(int to) {
    while (send(to, pattern, SIZE, MSG_NOSIGNAL) == SIZE) {
    }
}

static void produce_numbers(int to) {
    for (long number = 0; send(to, &number, sizeof number, MSG_NOSIGNAL) > 0; number++) {
    }
}

/* The kernel drops a signal that is ignored, unless the thread is traced. */
static void consume_and_signal(int from) {
    while (read(from, buffer, 65536) > 0) {
        kill(getppid(), SIGWINCH);
    }
}

/* Channels. The first descriptor is the peer's. */

static void by_pipe(int ends[2]) {
    EXPECT(pipe(ends), 0);
}

static void by_socket(int ends[2]) {
    EXPECT(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
}

static void by_packets(int ends[2]) {
    EXPECT(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends), 0);
}

static void by_tcp(int ends[2]) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0), room = 200000;
    EXPECT(bind(listener, (struct sockaddr *)&address, length) || listen(listener, 1), 0);
    EXPECT(getsockname(listener, (struct sockaddr *)&address, &length), 0);
    ends[1] = socket(AF_INET, SOCK_STREAM, 0);
    EXPECT(setsockopt(ends[1], SOL_SOCKET, SO_SNDBUF, &room, sizeof room), 0);
    EXPECT(connect(ends[1], (struct sockaddr *)&address, length), 0);
    ends[0] = accept(listener, NULL, NULL);
    close(listener);
}

static void by_terminal(int ends[2]) {
    struct termios raw = {0};
    cfmakeraw(&raw);
    ends[0] = posix_openpt(O_RDWR | O_NOCTTY);
    EXPECT(unlockpt(ends[0]), 0);
    ends[1] = open(ptsname(ends[0]), O_WRONLY | O_NOCTTY);
    EXPECT(tcsetattr(ends[1], TCSANOW, &raw), 0);
}

static void start_peer(void (*connect_ends)(int[2]), void (*work)(int)) {
    int ends[2];
    connect_ends(ends);
    if ((peer = fork()) == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        close(ends[1]);
        work(ends[0]);
        exit(0);
    }
    close(ends[0]);
    channel = ends[1];
}

static void end_peer(void) {
    int status;
    close(channel);
    EXPECT(waitpid(peer, &status, 0), peer);
    EXPECT(status, 0);
}

static int file_with_pattern(void) {
    int file = fileno(tmpfile());
    EXPECT(write(file, pattern, SIZE), SIZE);
    return file;
}

/* The calls. */

FRAME static void writes(void) {
    REPEAT {
        EXPECT(write(channel, pattern, SIZE), SIZE);
    }
}

FRAME static void vector_writes(void) {
    REPEAT {
        EXPECT(writev(channel, parts_of(pattern), PARTS), SIZE);
    }
}

FRAME static void sends(void) {
    REPEAT {
        EXPECT(send(channel, pattern, SIZE, 0), SIZE);
    }
}

FRAME static void sends_with_descriptor(void) {
    char control[CMSG_SPACE(sizeof(int))] __attribute__((aligned(8))) = {0};
    struct msghdr message = {NULL, 0, parts_of(pattern), PARTS, control, sizeof control, 0};
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    int passed = STDOUT_FILENO;
    *header = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof passed), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(header), &passed, sizeof passed);
    REPEAT {
        EXPECT(sendmsg(channel, &message, 0), SIZE);
    }
}

FRAME static void batched_sends(void) {
    REPEAT {
        struct mmsghdr one = {{.msg_iov = parts_of(pattern), .msg_iovlen = PARTS}, 0}, batch[] = {one, one};
        EXPECT(sendmmsg(channel, batch, 2, 0), 2);
        EXPECT(batch[0].msg_len + batch[1].msg_len, 2 * SIZE);
    }
}

FRAME static void sent_files(void) {
    int file = file_with_pattern();
    REPEAT {
        off_t position = 0;
        EXPECT(sendfile(channel, file, &position, SIZE), SIZE);
        EXPECT(position, SIZE);
    }
}

FRAME static void splices(void) {
    int ends[2];
    by_pipe(ends);
    EXPECT(fcntl(ends[1], F_SETPIPE_SZ, 1 << 20), 1 << 20);
    REPEAT {
        EXPECT(write(ends[1], pattern, SIZE), SIZE);
        /* It asks for more than the pipe has, and must not wait for that. */
        EXPECT(splice(ends[0], NULL, channel, NULL, 2 * SIZE, 0), SIZE);
    }
}

FRAME static void copied_files(void) {
    int from = file_with_pattern(), to = fileno(tmpfile());
    REPEAT {
        off_t read_at = 0, written_at = 0;
        EXPECT(ftruncate(to, 0), 0);
        EXPECT(copy_file_range(from, &read_at, to, &written_at, 2 * SIZE, 0), SIZE);
        EXPECT(pread(to, buffer, SIZE, 0), SIZE);
        check_and_clear_buffer();
    }
}

FRAME static void receives(void) {
    REPEAT {
        EXPECT(recv(channel, buffer, 50000, MSG_WAITALL | MSG_PEEK) > 0, 1);
        EXPECT(recv(channel, buffer, SIZE, MSG_WAITALL), SIZE);
        check_and_clear_buffer();
    }
}

FRAME static void message_receives(void) {
    REPEAT {
        char control[64];
        struct msghdr message = {NULL, 0, parts_of(buffer), PARTS, control, sizeof control, 0};
        EXPECT(recvmsg(channel, &message, MSG_WAITALL), SIZE);
        check_and_clear_buffer();
    }
}

FRAME static void batched_receives(void) {
    enum { BATCH = 1000 };
    static long numbers[BATCH];
    static struct iovec places[BATCH];
    static struct mmsghdr batch[BATCH];
    long next = 0;
    for (int at = 0; at < BATCH; at++) {
        places[at] = (struct iovec){&numbers[at], sizeof *numbers};
        batch[at].msg_hdr = (struct msghdr){.msg_iov = &places[at], .msg_iovlen = 1};
    }
    REPEAT {
        EXPECT(or_error(recvmmsg(channel, batch, BATCH, 0, NULL)), BATCH);
        for (int at = 0; at < BATCH; at++) {
            EXPECT(numbers[at], next++);
        }
    }
}

FRAME static void device_reads(void) {
    int zero = open("/dev/zero", O_RDONLY), noise = open("/dev/urandom", O_RDONLY);
    REPEAT {
        memset(buffer, 1, SIZE);
        EXPECT(pread(zero, buffer, SIZE, 0), SIZE);
        EXPECT(memchr(buffer, 1, SIZE), 0);
        EXPECT(read(noise, buffer, SIZE / 10), SIZE / 10);
        EXPECT(readv(zero, parts_of(buffer), PARTS), SIZE);
        EXPECT(getrandom(buffer, SIZE / 10, 0), SIZE / 10);
    }
}

FRAME static void listings(void) {
    int folder = open("/sys/devices/system/cpu/cpu0/topology", O_RDONLY);
    long whole = 0, length;
    while ((length = syscall(SYS_getdents64, folder, buffer, SIZE)) > 0) {
        whole += length;
    }
    REPEAT {
        lseek(folder, 0, SEEK_SET);
        EXPECT(syscall(SYS_getdents64, folder, buffer, SIZE), whole);
    }
}

/* A thread that is found running in this is often paused inside the call that follows. */
static void work_briefly(void) {
    for (volatile int step = 0; step < 50000; step++) {
    }
}

FRAME static void timed_waits(void) {
    struct timespec brief = {0, 1000};
    struct timeval tick = {0, 1};
    struct epoll_event event;
    struct io_event completion;
    struct sembuf take = {0, -1, 0};
    aio_context_t context = 0;
    sigset_t awaited;
    int ends[2], poller = epoll_create1(0), semaphore = semget(IPC_PRIVATE, 1, 0600), wrong = 0, rounds = 0;
    by_socket(ends);
    EXPECT(setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &tick, sizeof tick), 0);
    EXPECT(syscall(SYS_io_setup, 1, &context), 0);
    sigemptyset(&awaited);
    sigaddset(&awaited, SIGUSR2);
    /* The semaphore outlives the process, so it is removed before a failure is reported. */
    REPEAT {
        work_briefly();
        wrong |= (or_error(sigtimedwait(&awaited, NULL, &brief)) != -EAGAIN) << 0;
        work_briefly();
        wrong |= (or_error(semtimedop(semaphore, &take, 1, &brief)) != -EAGAIN) << 1;
        work_briefly();
        wrong |= (syscall(SYS_io_getevents, context, 1, 1, &completion, &brief) != 0) << 2;
        work_briefly();
        wrong |= (nanosleep(&brief, NULL) != 0) << 3;
        wrong |= (ppoll(NULL, 0, &brief, NULL) != 0) << 4;
        if (rounds++ % 10 == 0) {
            work_briefly();
            wrong |= (epoll_wait(poller, &event, 1, 1) != 0) << 5;
            wrong |= (or_error(recv(ends[0], buffer, 1, 0)) != -EAGAIN) << 6;
        }
    }
    semctl(semaphore, 0, IPC_RMID);
    EXPECT(wrong, 0);
}

static void on_alarm(int signal) {
    (void)signal;
}

/* A signal with a handler must still end a call. If it did not, these would never return. */
FRAME static void interrupted_calls(void) {
    struct sigaction action = {.sa_handler = on_alarm};
    struct itimerval often = {{0, 300}, {0, 300}}, never = {{0, 0}, {0, 0}};
    struct epoll_event event;
    int ends[2], poller = epoll_create1(0);
    by_pipe(ends);
    long room = fcntl(ends[1], F_GETPIPE_SZ);
    EXPECT(sigaction(SIGALRM, &action, NULL) || setitimer(ITIMER_REAL, &often, NULL), 0);
    REPEAT {
        work_briefly();
        long written = write(ends[1], pattern, SIZE);
        EXPECT(written, room < SIZE ? room : SIZE);
        EXPECT(read(ends[0], buffer, SIZE), written);
        work_briefly();
        EXPECT(or_error(epoll_wait(poller, &event, 1, -1)), -EINTR);
    }
    setitimer(ITIMER_REAL, &never, NULL);
}

/* Calls that are short by nature must stay so. If they did not, these would never return. */
FRAME static void short_calls(void) {
    int ends[2];
    by_pipe(ends);
    long room = fcntl(ends[1], F_GETPIPE_SZ);
    EXPECT(fcntl(ends[1], F_SETFL, O_NONBLOCK), 0);
    REPEAT {
        long written = write(ends[1], pattern, SIZE);
        EXPECT(written, room < SIZE ? room : SIZE);
        EXPECT(read(ends[0], buffer, SIZE), written);
    }
}

/* The thread is inside one of these nearly all the time. */
FRAME static void long_reads(void) {
    struct iovec parts[100];
    int noise = open("/dev/urandom", O_RDONLY), calls = 0;
    for (int at = 0; at < 100; at++) {
        parts[at] = (struct iovec){buffer, SIZE};
    }
    REPEAT {
        EXPECT(readv(noise, parts, 100), 100 * SIZE);
        printf("call %d\n", ++calls);
    }
}

static const struct {
    const char *name;
    void (*calls)(void);
    void (*connect_ends)(int[2]);
    void (*peer_work)(int);
} KINDS[] = {
    {"write-pipe", writes, by_pipe, consume},
    {"write-socket", writes, by_socket, consume},
    {"write-terminal", writes, by_terminal, consume},
    {"write-with-ignored-signals", writes, by_pipe, consume_and_signal},
    {"writev", vector_writes, by_pipe, consume},
    {"send", sends, by_tcp, consume},
    {"sendmsg", sends_with_descriptor, by_socket, consume_one_descriptor_each},
    {"sendmmsg", batched_sends, by_socket, consume},
    {"sendfile", sent_files, by_tcp, consume},
    {"splice", splices, by_socket, consume},
    {"copy_file_range", copied_files, NULL, NULL},
    {"recv", receives, by_tcp, produce},
    {"recvmsg-tcp", message_receives, by_tcp, produce},
    {"recvmsg-unix", message_receives, by_socket, produce},
    {"recvmmsg", batched_receives, by_packets, produce_numbers},
    {"devices", device_reads, NULL, NULL},
    {"getdents", listings, NULL, NULL},
    {"waits", timed_waits, NULL, NULL},
    {"handlers", interrupted_calls, NULL, NULL},
    {"short", short_calls, NULL, NULL},
    {"long", long_reads, NULL, NULL},
};

int main(int count, char **arguments) {
    if (count < 2) {
        return 3;
    }
    seconds = atof(arguments[1]);
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (unsigned at = 0; at < SIZE; at++) {
        pattern[at] = (char)(at * 2654435761u >> 24);
    }
    say("ready");
    for (size_t at = 0; at < sizeof KINDS / sizeof *KINDS; at++) {
        kind = KINDS[at].name;
        if (count > 2 ? strcmp(arguments[2], kind) != 0 : KINDS[at].calls == long_reads) {
            continue;
        }
        if (KINDS[at].peer_work != NULL) {
            start_peer(KINDS[at].connect_ends, KINDS[at].peer_work);
        }
        KINDS[at].calls();
        if (KINDS[at].peer_work != NULL) {
            end_peer();
        }
    }
    say("all right");
    return 0;
}
