// The reader's place: the run, the rank, the overlay, the filter and the order. It is kept in the address, so that it
// survives a reload and Back, and can be sent as a link. TensorBoard keeps its own settings there too.

const PREFIX = "memory.";
const FIELDS = ["run", "rank", "overlay", "filter", "sort"];

export class Place {
  /** `host` is the window whose address the reader sees. */
  constructor(host, onChange) {
    this.host = host;
    this.read();
    const follow = () => {
      this.read();
      onChange();
    };
    host.addEventListener("popstate", follow);
    window.addEventListener("pagehide", () => host.removeEventListener("popstate", follow));
  }

  /** The overlaid runs. One that is taken out leaves an empty slot, so that the others keep their colours. */
  get slots() {
    return this.overlay ? this.overlay.split(",").map(decode) : [];
  }

  read() {
    const given = new URLSearchParams(this.host.location.hash.slice(1));
    for (const field of FIELDS) this[field] = given.get(PREFIX + field) ?? "";
  }

  /** Change some fields. Back returns to the place before, unless the change `isMinor`. */
  go(changes, { isMinor = false } = {}) {
    Object.assign(this, changes);
    const { history, location } = this.host;
    const theirs = location.hash.slice(1).split("&");
    const kept = theirs.filter((part) => part && !part.startsWith(PREFIX));
    const given = FIELDS.filter((field) => this[field]);
    const ours = given.map((field) => `${PREFIX}${field}=${encodeURIComponent(this[field])}`);
    const address = new URL(location.href);
    address.hash = [...kept, ...ours].join("&");
    history[isMinor ? "replaceState" : "pushState"](history.state, "", address);
  }

  setOverlaid(id, isOn) {
    const slots = this.slots.map((taken) => (taken === id ? "" : taken));
    if (isOn) slots[slots.includes("") ? slots.indexOf("") : slots.length] = id;
    this.go({ overlay: slots.map(encodeURIComponent).join(",").replace(/,+$/, "") });
  }
}

/** Undo `encodeURIComponent`. Unlike its counterpart, this takes a link that has been cut short. */
function decode(text) {
  return new URLSearchParams(`text=${text}`).get("text");
}
