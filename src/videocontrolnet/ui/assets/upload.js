const [container, button, fileInput, errorText] = element.querySelectorAll("div, button, input, p");
const {route, dropSelector, maxBytes, tooLargeMessage} = container.dataset, label = button.textContent;
let percent = null;  // null unless an upload is in progress

function updateButton() {
    button.disabled = !props.value || percent !== null;
    button.textContent = percent === null ? label : `Uploading… ${percent}%`;
    button.ariaBusy = percent !== null;
    button.style.setProperty("--progress", `${percent ?? 0}%`);
}
function postFile(url, file, onProgress) {
    return new Promise((resolve, reject) => {
        const request = new XMLHttpRequest();  // fetch reports no progress
        request.upload.onprogress = ({loaded}) => onProgress(loaded);
        request.onloadend = () => request.status === 200 ? resolve()
            : reject(request.status === 409 ? request.responseText : "The upload was interrupted. Try again.");
        request.open("POST", url);
        request.send(file);
    });
}
async function uploadFiles(files) {
    const totalBytes = files.reduce((size, file) => size + file.size, 0);
    const uploadId = Math.random().toString(36).slice(2);
    if (totalBytes > maxBytes) throw tooLargeMessage;
    let sentBytes = 0;
    for (const file of files) {
        const query = new URLSearchParams({name: file.name, ...file === files.at(-1) && {last: 1}});
        await postFile(`session/${route}/${uploadId}?${query}`, file, loaded => {
            percent = Math.floor(100 * (sentBytes + loaded) / (totalBytes || 1));
            updateButton();
            element.dispatchEvent(new Event("uploading"));
        });
        sentBytes += file.size;
    }
}
async function startUpload(selection) {
    if (button.disabled) return errorText.textContent = "An upload or render is in progress. Wait, or cancel it.";
    [percent, errorText.textContent] = [0, ""];
    updateButton();
    await Promise.all(selection).then(files => uploadFiles(files.flat())).catch(error => errorText.textContent = error);
    percent = null;
    updateButton();
}
async function listFiles(item) {
    const entry = item.webkitGetAsEntry();
    if (!entry?.isDirectory) return item.getAsFile() ?? [];
    const reader = entry.createReader(), entries = [], readBatch = () => new Promise(reader.readEntries.bind(reader));
    for (let batch = await readBatch(); batch.length; batch = await readBatch()) entries.push(...batch);
    return Promise.all(entries.filter(child => child.isFile).map(child => new Promise(child.file.bind(child))));
}

button.onclick = () => fileInput.click();
fileInput.onchange = () => {
    startUpload([...fileInput.files]);
    fileInput.value = "";  // so that selecting the same file again fires `change`
};
for (const name of ["dragover", "drop"]) document.addEventListener(name, event => {
    if (!element.isConnected || !event.target.closest?.(dropSelector)) return;
    event.preventDefault();
    if (name === "drop") startUpload([...event.dataTransfer.items].map(listFiles));
}, true);
watch("value", () => {
    if (props.value && percent === null) errorText.textContent = "";
    updateButton();
});
updateButton();
