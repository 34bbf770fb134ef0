//! The web page, in a real browser and without one.

mod access;
mod job;
mod lists;
mod output;

use crate::rig::{Browser, Client, Cluster, Sandbox};

/// Text that would run a script if the page did not escape it.
const HTML: &str = "<img/src=x/onerror=window.broken=1></pre><script>window.broken=1</script>&amp;";

/// A browser, and a cluster that serves the page and has one node of four cores.
struct Scene<'a> {
    browser: Browser<'a>,
    cluster: Cluster<'a>,
    admin: Client<'a>,
}

impl<'a> Scene<'a> {
    fn new(sandbox: &'a Sandbox) -> Option<Self> {
        let browser = Browser::open(sandbox)?;
        let mut cluster =
            Cluster::start(sandbox.client(), Cluster::free_address(), "state", "--web 0");
        cluster.add_agent("n1", "");
        Some(Self { browser, admin: cluster.admin(), cluster })
    }
}

/// Opens the page with a new link of this user. `job` may be empty.
fn open(browser: &Browser<'_>, user: &Client<'_>, job: &str) {
    browser.visit(user.mpictl("web").words(job).succeed().trim());
}

/// Returns the CSS selector of a job's row.
fn row(job: &str) -> String {
    format!("#jobs a[href$='{job}']")
}

/// Returns a shell command that waits until the test has written this file.
fn gate(file: &str) -> String {
    format!("until [ -e {file} ]; do sleep 0.05; done")
}
