//! The `quotagate` command. `cli` reads the flags, and `gateway` puts a running gateway together.

mod admin;
mod cli;
mod decide;
mod file_watch;
mod gateway;
mod logging;
mod pages;
mod policy_files;
mod proxy;
mod server;
mod tls;
mod upstream;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    cli::run()
}
