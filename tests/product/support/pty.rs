//! A person at a terminal.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::mpsc::{Receiver, channel};
use std::thread;

use rustix::fs::{Mode, OFlags};
use rustix::process::{ioctl_tiocsctty, setsid};
use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

use super::{PATIENCE, wait_until};

const ROWS: u16 = 60;
const COLUMNS: u16 = 100;

pub struct Pty {
    pub child: Child,
    keyboard: File,
    screen: Receiver<Vec<u8>>,
    unread: Vec<u8>,
    emulator: vt100::Parser,
}

impl Pty {
    pub fn run(command: Command) -> Self {
        Self::sized(command, COLUMNS)
    }

    pub fn sized(mut command: Command, columns: u16) -> Self {
        let keyboard = File::from(openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY).unwrap());
        grantpt(&keyboard).and_then(|()| unlockpt(&keyboard)).unwrap();
        let name = ptsname(&keyboard, Vec::new()).unwrap();
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let end =
            || rustix::fs::open(OsStr::from_bytes(name.as_bytes()), flags, Mode::empty()).unwrap();
        #[expect(unsafe_code, reason = "only the child can make the terminal its own")]
        // SAFETY: both are plain system calls, and the child's standard input is open.
        unsafe {
            command.pre_exec(|| {
                Ok(setsid().and_then(|_| ioctl_tiocsctty(BorrowedFd::borrow_raw(0)))?)
            });
        }
        tcsetwinsize(end(), size(columns)).unwrap();
        let child =
            command.env("TERM", "xterm").stdin(end()).stdout(end()).stderr(end()).spawn().unwrap();

        let (sender, screen) = channel();
        let mut output = keyboard.try_clone().unwrap();
        thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(len @ 1..) = output.read(&mut buffer) {
                let _ = sender.send(buffer[..len].to_vec());
            }
        });
        Self {
            child,
            keyboard,
            screen,
            unread: Vec::new(),
            emulator: vt100::Parser::new(ROWS, columns, 0),
        }
    }

    /// Waits until `text` is shown, and returns what came before it.
    #[track_caller]
    pub fn expect(&mut self, text: &str) -> String {
        loop {
            if let Some(at) =
                self.unread.windows(text.len()).position(|window| window == text.as_bytes())
            {
                let read: Vec<_> = self.unread.drain(..at + text.len()).collect();
                self.emulator.process(&read);
                return String::from_utf8_lossy(&read[..at]).into();
            }
            match self.screen.recv_timeout(PATIENCE) {
                Ok(bytes) => self.unread.extend(bytes),
                Err(_) => panic!("no {text:?} in {:?}", String::from_utf8_lossy(&self.unread)),
            }
        }
    }

    /// What a person sees, up to the text that was last expected.
    pub fn screen(&self) -> String {
        self.emulator.screen().contents()
    }

    pub fn resize(&mut self, columns: u16) {
        tcsetwinsize(&self.keyboard, size(columns)).unwrap();
        self.emulator.screen_mut().set_size(ROWS, columns);
    }

    /// Waits until the program reads single keys.
    pub fn wait_for_raw_mode(&self) {
        wait_until(|| !tcgetattr(&self.keyboard).unwrap().local_modes.contains(LocalModes::ICANON));
    }

    pub fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    /// Types a message at the next prompt.
    #[track_caller]
    pub fn say(&mut self, message: &str) {
        self.expect("> ");
        self.press(&format!("{message}\r"));
        self.expect("\x1b[?2004l");
    }

    pub fn exit_status(mut self) -> Option<i32> {
        self.child.wait().unwrap().code()
    }
}

fn size(columns: u16) -> Winsize {
    Winsize { ws_row: ROWS, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 }
}

impl Drop for Pty {
    fn drop(&mut self) {
        let _ = self.child.kill();
    }
}
