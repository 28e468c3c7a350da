//! `quotagate completions`

use clap::CommandFactory;
use clap_complete::Shell;

#[derive(clap::Args)]
pub(super) struct Completions {
    /// The shell to write it for
    shell: Shell,
}

impl Completions {
    pub(super) fn run(self) -> anyhow::Result<()> {
        // Not straight to standard output, where the generator panics if the reader has gone.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut super::Command::command(), "quotagate", &mut script);
        super::print_part(&script).map(drop)
    }
}
