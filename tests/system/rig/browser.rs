//! Headless Chromium, driven over WebDriver. It ends with the sandbox.

use serde_json::{Value, json};

use super::{Sandbox, skip, wait_for, wait_until};

/// One session of the browser.
pub struct Browser<'a> {
    sandbox: &'a Sandbox,
    session: String,
}

impl<'a> Browser<'a> {
    /// WebDriver's codes for keys that are not characters.
    pub const TAB: &'static str = "\u{e004}";
    pub const ENTER: &'static str = "\u{e007}";
    pub const RIGHT: &'static str = "\u{e014}";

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
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
            "--window-size=1400,1000",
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

    /// Waits until a JavaScript expression is true.
    #[track_caller]
    pub fn wait_until(&self, condition: &str) {
        wait_until(condition, || self.evaluate(&format!("!!({condition})")) == true);
    }

    /// Waits until the page has gone through a whole refresh that began after this call.
    #[track_caller]
    pub fn wait_for_refresh(&self) {
        self.evaluate("performance.clearResourceTimings()");
        self.wait_until("performance.getEntriesByType('resource').filter(it => it.name.includes('api/cluster')).length > 2");
    }

    /// Returns the text of each element that a CSS selector finds.
    pub fn texts(&self, selector: &str) -> Vec<String> {
        let texts = format!(
            "[...document.querySelectorAll({})].map(it => it.textContent)",
            json!(selector)
        );
        serde_json::from_value(self.evaluate(&texts)).unwrap()
    }

    /// Makes the page as wide as a telephone's, or as any other.
    pub fn set_width(&self, width: u32) {
        let metrics =
            json!({ "width": width, "height": 800, "deviceScaleFactor": 1, "mobile": false });
        self.devtools("Emulation.setDeviceMetricsOverride", metrics);
    }

    /// Sends a command of Chromium's DevTools protocol.
    pub fn devtools(&self, command: &str, parameters: Value) {
        self.post("/goog/cdp/execute", json!({ "cmd": command, "params": parameters }));
    }

    /// Presses and releases a key for each character.
    pub fn type_keys(&self, keys: &str) {
        let stroke = |key| ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": key }));
        let actions: Vec<_> = keys.chars().flat_map(stroke).collect();
        self.post(
            "/actions",
            json!({ "actions": [{ "type": "key", "id": "keys", "actions": actions }] }),
        );
    }

    /// Replaces the text of a field by typing.
    pub fn fill(&self, selector: &str, keys: &str) {
        self.evaluate(&format!(
            "[it => it.focus(), it => it.select()].forEach(act => act(document.querySelector({})))",
            json!(selector)
        ));
        self.type_keys(keys);
    }

    /// Moves the mouse to an element, and presses a button: 0 is the left one, and 1 the middle one.
    pub fn press(&self, selector: &str, button: u8) {
        let found = format!("document.querySelector({})", json!(selector));
        self.wait_until(&format!("{found}?.checkVisibility()"));
        let element =
            self.evaluate(&format!("({found}.scrollIntoView({{ block: 'nearest' }}), {found})"));
        let point = json!({ "type": "pointerMove", "origin": element, "x": 0, "y": 0 });
        self.mouse(json!([point, { "type": "pointerDown", "button": button }]));
    }

    pub fn release(&self, button: u8) {
        self.mouse(json!([{ "type": "pointerUp", "button": button }]));
    }

    pub fn click(&self, selector: &str) {
        self.press(selector, 0);
        self.release(0);
    }

    /// Opens a link in a second tab with the middle button, and goes to that tab.
    pub fn open_in_new_tab(&self, selector: &str) {
        let first = self.call("/window", &[]);
        self.press(selector, 1);
        self.release(1);
        let other = || {
            self.call("/window/handles", &[]).as_array()?.iter().find(|it| **it != first).cloned()
        };
        self.post("/window", json!({ "handle": wait_for("a second tab", other) }));
    }

    fn mouse(&self, actions: Value) {
        self.post(
            "/actions",
            json!({ "actions": [{ "type": "pointer", "id": "mouse", "actions": actions }] }),
        );
    }

    fn post(&self, path: &str, body: Value) -> Value {
        self.call(path, &["--data", &body.to_string()])
    }

    fn call(&self, path: &str, arguments: &[&str]) -> Value {
        let curl = self.sandbox.command("curl --silent --fail-with-body");
        let request = arguments.iter().fold(curl, |curl, argument| curl.arg(argument));
        serde_json::from_str::<Value>(&request.arg(format!("{}{path}", self.session)).succeed())
            .unwrap()["value"]
            .take()
    }
}
