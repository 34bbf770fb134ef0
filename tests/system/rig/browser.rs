//! Headless Chromium, driven over WebDriver. It ends with the sandbox.

use serde_json::{Value, json};

use super::{Sandbox, skip, wait_for};

/// One session of the browser.
pub struct Browser<'a> {
    sandbox: &'a Sandbox,
    session: String,
}

impl<'a> Browser<'a> {
    /// Starts the browser. Skips the test and returns `None` if there is no chromedriver.
    pub fn open(sandbox: &'a Sandbox) -> Option<Self> {
        if sandbox.command("which chromedriver").finish().code != 0 {
            skip("it needs chromium and chromium-driver, which scripts/test installs");
            return None;
        }
        let driver = sandbox.command("chromedriver --port=0").start_resident();
        let port = wait_for("chromedriver", || {
            Some(
                driver
                    .stdout()
                    .split_once("successfully on port ")?
                    .1
                    .split_once('.')?
                    .0
                    .to_owned(),
            )
        });
        let mut args = vec![
            "--headless",
            "--disable-gpu",
            "--disable-background-networking",
            "--disable-component-update",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ];
        // Chromium refuses to run its own sandbox as root.
        args.extend(nix::unistd::geteuid().is_root().then_some("--no-sandbox"));
        let browser = Self { sandbox, session: format!("http://127.0.0.1:{port}/session") };
        let made = browser.post("", json!({ "capabilities": { "alwaysMatch": { "goog:chromeOptions": { "args": args } } } }));
        Some(Self {
            session: format!("{}/{}", browser.session, made["sessionId"].as_str().unwrap()),
            sandbox,
        })
    }

    pub fn visit(&self, url: &str) {
        self.post("/url", json!({ "url": url }));
    }

    /// Evaluates a JavaScript expression in the page.
    pub fn evaluate(&self, expression: &str) -> Value {
        self.post("/execute/sync", json!({ "script": format!("return {expression}"), "args": [] }))
    }

    /// Waits until the page shows `text`, and returns all of the page's text.
    #[track_caller]
    pub fn wait_for_text(&self, text: &str) -> String {
        let shown = || Some(self.evaluate("document.body.innerText").as_str()?.to_owned());
        wait_for(&format!("{text:?} on the page"), || shown().filter(|shown| shown.contains(text)))
    }

    fn post(&self, path: &str, body: Value) -> Value {
        let request =
            self.sandbox.command("curl --silent --fail-with-body --data").arg(body.to_string());
        serde_json::from_str::<Value>(&request.arg(format!("{}{path}", self.session)).succeed())
            .unwrap()["value"]
            .take()
    }
}
