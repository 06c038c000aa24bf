// glibc's allocator hands large buffers back to the kernel, and faults them in again per request.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    tidegate::main(std::env::args_os())
}
