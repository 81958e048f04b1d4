//! Headless Chromium or Firefox, driven over WebDriver.

use std::{net::TcpStream, process::Command};

use reqwest::Method;
use serde_json::{Value, json};

use crate::{Call, Process, client, eventually, free_ports};

/// One browser session, and the driver process that runs it.
pub struct Browser {
    session_url: String,
    is_chromium: bool,
    _driver: Process,
}

impl Browser {
    /// Starts Chromium.
    pub fn start() -> Self {
        let mut arguments = vec![
            "--headless",
            "--disable-gpu",
            "--disable-background-networking",
            "--disable-component-update",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
            "--window-size=1360,1000",
        ];
        // Chromium refuses to start as root unless its sandbox is disabled.
        if nix::unistd::geteuid().is_root() {
            arguments.push("--no-sandbox");
        }
        Self::drive("chromedriver", json!({ "goog:chromeOptions": { "args": arguments } }))
    }

    pub fn firefox() -> Self {
        let options = json!({
            "args": ["-headless", "--width=1360", "--height=1000"],
            "prefs": {
                "network.dns.disabled": true,
                "network.proxy.type": 0,
                "dom.ipc.processPrelaunch.enabled": false,
            },
        });
        Self::drive("geckodriver", json!({ "moz:firefoxOptions": options }))
    }

    fn drive(program: &str, capabilities: Value) -> Self {
        let port = free_ports();
        let mut command = Command::new(program);
        command.arg(format!("--port={port}"));
        let is_chromium = program == "chromedriver";
        if !is_chromium {
            command.arg(format!("--websocket-port={}", port + 1));
        }
        let mut driver = Process::start(&mut command);
        driver.until("the driver's port", |_| TcpStream::connect(("127.0.0.1", port)).ok());
        let url = format!("http://127.0.0.1:{port}/session");
        let request =
            client().post(&url).json(&json!({ "capabilities": { "alwaysMatch": capabilities } }));
        let id = request.expect(200).json()["value"]["sessionId"].take();
        Self {
            session_url: format!("{url}/{}", id.as_str().unwrap()),
            is_chromium,
            _driver: driver,
        }
    }

    /// Sends a WebDriver command to the session, and returns its result.
    #[track_caller]
    fn post(&self, path: &str, body: Value) -> Value {
        let request = client().post(format!("{}{path}", self.session_url)).json(&body);
        request.expect(200).json()["value"].take()
    }

    pub fn open(&self, url: &str) {
        self.post("/url", json!({ "url": url }));
    }

    pub fn reload(&self) {
        self.post("/refresh", json!({}));
    }

    /// Runs all later commands in a frame, until the next [`Self::open`] or [`Self::reload`].
    pub fn enter_frame(&self, xpath: &str) {
        self.post("/frame", json!({ "id": self.reference(xpath) }));
    }

    /// Makes the page 360 pixels wide. Firefox stops at the least width that it allows for a window.
    pub fn use_phone_width(&self) {
        if self.is_chromium {
            let size =
                json!({ "width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": false });
            let command = json!({ "cmd": "Emulation.setDeviceMetricsOverride", "params": size });
            self.post("/goog/cdp/execute", command);
        } else {
            self.post("/window/rect", json!({ "width": 360, "height": 740 }));
        }
        self.wait_for("innerWidth <= 500");
    }

    /// Waits until an element matches `xpath`, and returns WebDriver's reference to it.
    #[track_caller]
    fn reference(&self, xpath: &str) -> Value {
        let query = json!({ "using": "xpath", "value": xpath });
        eventually(xpath, || self.post("/elements", query.clone()).get(0).cloned())
    }

    /// Waits until an element matches `xpath`, and returns the element's WebDriver path.
    #[track_caller]
    fn find(&self, xpath: &str) -> String {
        let found = self.reference(xpath);
        format!(
            "/element/{}",
            found.as_object().unwrap().values().next().unwrap().as_str().unwrap()
        )
    }

    #[track_caller]
    pub fn click(&self, xpath: &str) {
        self.post(&(self.find(xpath) + "/click"), json!({}));
    }

    /// Replaces the content of an input field. A `\n` in `text` presses Enter.
    #[track_caller]
    pub fn type_into(&self, xpath: &str, text: &str) {
        let field = self.find(xpath);
        self.post(&format!("{field}/clear"), json!({}));
        self.post(&format!("{field}/value"), json!({ "text": with_key_codes(text) }));
    }

    #[track_caller]
    pub fn double_click(&self, xpath: &str) {
        let point =
            json!({ "type": "pointerMove", "origin": self.reference(xpath), "x": 0, "y": 0 });
        let [down, up] =
            ["pointerDown", "pointerUp"].map(|kind| json!({ "type": kind, "button": 0 }));
        let mouse =
            json!({ "type": "pointer", "id": "mouse", "actions": [point, down, up, down, up] });
        self.post("/actions", json!({ "actions": [mouse] }));
    }

    /// Types into whatever has the focus. `\t` is Tab, and `\n` is Enter.
    pub fn press(&self, keys: &str) {
        let strokes: Vec<_> = with_key_codes(keys)
            .chars()
            .flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": key })))
            .collect();
        let keyboard = json!({ "type": "key", "id": "keyboard", "actions": strokes });
        self.post("/actions", json!({ "actions": [keyboard] }));
    }

    /// Runs `script` in the page as the body of a JavaScript function, and returns its result.
    #[track_caller]
    pub fn run_script(&self, script: &str, arguments: Value) -> Value {
        self.post("/execute/sync", json!({ "script": script, "args": arguments }))
    }

    /// Waits until a JavaScript expression is truthy, and returns its value.
    #[track_caller]
    pub fn wait_for(&self, expression: &str) -> Value {
        let script = format!("return ({expression}) || null");
        eventually(expression, || {
            Some(self.run_script(&script, json!([]))).filter(|value| !value.is_null())
        })
    }
}

/// Replaces tabs and newlines with WebDriver's codes for the keys Tab and Enter.
fn with_key_codes(text: &str) -> String {
    text.replace('\t', "\u{e004}").replace('\n', "\u{e006}")
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = client().request(Method::DELETE, &self.session_url).try_reply();
    }
}
