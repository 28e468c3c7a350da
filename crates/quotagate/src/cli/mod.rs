//! The commands, one module each.

mod check;
mod demo;
mod serve;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;
use quotagate_core::PolicyErrors;

/// A rate-limit and quota gateway for HTTP APIs
#[derive(Parser)]
#[command(name = "quotagate", version, max_term_width = 110)]
enum Command {
    /// Serve a sample API behind the gateway, and print what to try
    Demo(demo::Demo),
    /// Meter and proxy the requests to an API
    Serve(serve::Serve),
    /// Check a policy, and list all of its errors
    Check(check::Check),
    /// Print the JSON Schema of a policy file, for editors
    Schema,
}

/// Marks an error as one in what the user gave, which exits with 2 as a bad flag does.
#[derive(Debug)]
pub(crate) struct BadInput(pub(crate) String);

impl std::fmt::Display for BadInput {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for BadInput {}

pub(crate) fn run() -> ExitCode {
    let result = match Command::parse() {
        Command::Demo(demo) => demo.run(),
        Command::Serve(serve) => serve.run(),
        Command::Check(check) => check.run(),
        Command::Schema => print(&quotagate_core::json_schema()),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    let label = if error.is::<PolicyErrors>() { "" } else { "error: " };
    // There is nowhere left to report a failure to report.
    let _ = writeln!(std::io::stderr(), "{label}{error:#}");
    ExitCode::from(if error.is::<PolicyErrors>() || error.is::<BadInput>() { 2 } else { 1 })
}

/// Writes a result to standard output. A reader that has had enough, such as `head`, is no error.
pub(crate) fn print(text: &str) -> anyhow::Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
