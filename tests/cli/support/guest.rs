//! An emulated aarch64 machine with a real kernel, under QEMU. `.ci/arm` gathers the parts.

use std::path::PathBuf;

use serde_json::Value;

use super::{Lab, Level, Profile, needs, needs_tools, text};

/// The programs in the guest, with their compiler flags.
const PROGRAMS: [(&str, &str); 7] = [
    // Few system calls: the emulator delivers an overflow of instructions late, often at the next one.
    ("tree", "-g -fomit-frame-pointer -pthread -DSTEPS=1000000"),
    ("transfers", "-pthread"),
    // On one CPU a pause is so brief that only frequent signals meet it.
    ("bystander", "-pthread -DSIGNAL_MICROS=700"),
    ("privileged", ""),
    ("waits", "-pthread"),
    ("brief", "-pthread"),
    ("swapping", "-mno-outline-atomics"),
];

pub struct Guest {
    pub lab: Lab,
    pub console: String,
}

impl Guest {
    /// Runs `script` as root in /tmp. `show NAME COMMAND…` passes a command's output out.
    /// Each instruction takes 2^`shift` cycles.
    pub fn run(shift: u32, script: &str) -> Option<Self> {
        Self::with_cpus(1, shift, script)
    }

    pub fn with_cpus(cpus: u32, shift: u32, script: &str) -> Option<Self> {
        let parts = std::env::var_os("ARM_MACHINE").map(PathBuf::from);
        needs(parts.is_some(), "ARM_MACHINE, a folder that .ci/arm has filled");
        let parts = parts?.canonicalize().unwrap().display().to_string();
        if !needs_tools(&["aarch64-linux-gnu-gcc", "cpio"]) {
            return None;
        }
        let lab = Lab::new(Level::Own);
        let init = format!(
            "#!/bin/busybox sh
            /bin/busybox --install -s /bin
            mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev
            echo user:x:1000:1000::/tmp:/bin/sh >/etc/passwd; chmod 777 /tmp; cd /tmp
            show() {{ echo \"<$1>\"; shift; \"$@\"; echo '</>'; }}
            profile() {{ show report stalltop report --json $1; show folded stalltop export --format folded $1; }}
            {script}
            poweroff -f"
        );
        std::fs::write(lab.path("init"), init).unwrap();
        for (name, flags) in PROGRAMS {
            lab.build_once(
                name,
                &format!("aarch64-linux-gnu-gcc -O2 -static {flags} $SOURCES/{name}.c -o {name}"),
            );
        }
        lab.shell(&format!(
            "mkdir -p root/bin root/proc root/sys root/dev root/tmp root/etc; install init root
            cp -L '{parts}/busybox' '{parts}/stalltop' root/bin; mv {} root/bin
            cd root; find . | cpio --quiet -o -H newc -R 0:0 >../initrd",
            PROGRAMS.map(|program| program.0).join(" ")
        ));
        let options = format!(
            "900 '{parts}/qemu/usr/bin/qemu-system-aarch64' -accel tcg -M virt -cpu neoverse-n1 -icount shift={shift},sleep=off \
             -m 512 -smp {cpus} -nic none -nodefaults -display none -serial stdio -no-reboot -kernel '{parts}/kernel' \
             -initrd initrd -append 'console=ttyAMA0 quiet panic=-1'"
        );
        let host = std::env::consts::ARCH;
        let libraries = format!("{parts}/qemu/usr/lib/{host}-linux-gnu:{parts}/qemu/lib/{host}-linux-gnu");
        let output = lab.command("timeout", &options).env("LD_LIBRARY_PATH", libraries).output().unwrap();
        assert!(output.status.success(), "{}{}", text(&output.stdout), text(&output.stderr));
        Some(Self { lab, console: text(&output.stdout).replace('\r', "") })
    }

    #[track_caller]
    pub fn shown(&self, name: &str) -> &str {
        let rest =
            self.console.split_once(&format!("<{name}>\n")).and_then(|split| split.1.split_once("</>"));
        rest.unwrap_or_else(|| panic!("no {name} in {}", self.console)).0
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_str(self.shown(name)).unwrap_or_else(|_| panic!("{}", self.console))
    }

    pub fn profile(&self) -> Profile {
        Profile::new(self.json("report"), self.shown("folded"))
    }
}
